"""What `validate` and `schema` say of an experiment before it runs."""
