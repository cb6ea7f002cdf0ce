"""The reader of text files lives in `constraints`, where profiles can reach it too."""

from constraints.text_file import read_text as read_text
