"""What each verb does, between the command line above and the cluster's API below."""
