"""The run behind `tidemill train`. Start reading at run.py."""
