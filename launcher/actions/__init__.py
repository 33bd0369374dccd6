"""The work of each verb, between the command line above and the cluster's API below."""
