"""Hugging Face data sets, in folders and on the hub. `find_split` gives the files that a data key names."""

from train_entry.storage.data_sets.address import DataLocation, HubAddress, folder_and_choice, is_hub_data
from train_entry.storage.data_sets.descriptions import class_label_names
from train_entry.storage.data_sets.repository import HubSnapshot, check_is_no_pointer
from train_entry.storage.data_sets.splits import DataSplit, fetch_if_on_hub, find_split

__all__ = [
    "DataLocation",
    "DataSplit",
    "HubAddress",
    "HubSnapshot",
    "check_is_no_pointer",
    "class_label_names",
    "fetch_if_on_hub",
    "find_split",
    "folder_and_choice",
    "is_hub_data",
]
