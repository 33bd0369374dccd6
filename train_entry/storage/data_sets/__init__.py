"""Hugging Face data sets, in folders and on the hub. `find_split` gives the files that a data key names."""
