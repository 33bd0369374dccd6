"""The stores behind a `Location`: the local disk, S3, GCS and Azure."""
