"""Between text and tokens: templates, detokenising, stop strings, tool calls and reasoning."""
