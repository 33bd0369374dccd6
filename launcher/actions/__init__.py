"""This layer does each verb's work, between the command line above and the cluster's API below."""
