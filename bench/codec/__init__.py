"""The codec beside other compressors."""
