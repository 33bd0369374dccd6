"""Makes what a platform engineer deploys: the dashboard, the plain manifests and the image's package list."""
