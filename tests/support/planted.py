"""Secrets for a test to plant in an environment, and the search for them."""

PLANTED = {
    "PLANTED_SECRET_ACCESS_KEY": "canary-one/with+signs",
    "PLANTED_AZURE_STORAGE_KEY": "canary-two==",
    "PLANTED_DATABASE_URL": "postgres://me:canary-three@db.example/names",
}


def files_with(needle, folder):
    """Returns the files below a `Location` that hold the text."""
    found = []
    for entry in (folder / name for name in folder.names()):
        if entry.kind() == "directory":
            found += files_with(needle, entry)
        elif needle.encode() in entry.read():
            found.append(entry.url)
    return found
