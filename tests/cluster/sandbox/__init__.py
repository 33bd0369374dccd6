"""A real one-node Kubernetes cluster and a real S3 server, in Linux namespaces with no route out."""
