"""The index of a run's samples, which is kept between starts.

    a file's lines  --lines.py-->  rows and text  --parts.py-->  files in the user's cache
                                                  --table.py-->  a table in memory, for queries

A part covers some lines of one file, so a run that grows only adds parts. Each part says which
state of its file it was made from, and has checksums. One that is stale or damaged is made again.
"""
