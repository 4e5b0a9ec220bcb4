"""Archives: files and folders that people already have, compressed and given back byte for byte."""
