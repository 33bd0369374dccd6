import pytest


@pytest.fixture(scope="module", autouse=True)
def no_ambient_cluster(tmp_path_factory):
    """Reading verbs ask the configured cluster for site defaults, and it must not be the developer's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(tmp_path_factory.mktemp("kube") / "absent"))
        patch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
        yield
