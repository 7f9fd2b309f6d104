"""One spelling for each idiom, whichever exporter wrote it."""
