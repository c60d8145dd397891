"""Each API's bodies and replies, as translations to a `GenerateCall` and from `SampleResult`s.

Nothing here knows of HTTP or of the front end, and no dialect builds another's JSON.
"""
