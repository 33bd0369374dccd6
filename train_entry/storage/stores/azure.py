"""Azure Blob Storage, through adlfs."""

import re
import secrets
import time
from collections.abc import Iterator
from typing import Any

from train_entry.errors import InputError
from train_entry.storage.failures import has_cause
from train_entry.storage.stores.base import CONNECT_SECONDS, READ_SECONDS
from train_entry.storage.stores.multipart import MultipartStore

_ACCOUNT_IN_URL = re.compile(r"\w+://(?:[^/@]+@)?([^/@.]+)\.(?:dfs|blob)\.core\.windows\.net(?:/|$)")


class AzureStore(MultipartStore):
    """The store for az:// and abfs:// URLs."""

    extra = "azure"
    credentials_advice = (
        "for Azure, AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY; "
    )
    credential_file_variables = ("AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_CERTIFICATE_PATH")

    def options(self) -> dict[str, Any]:
        return {"connection_timeout": CONNECT_SECONDS, "read_timeout": READ_SECONDS}

    def filesystem(self) -> Any:
        fs = super().filesystem()
        named, connected = _ACCOUNT_IN_URL.match(self.url), fs.service_client.account_name
        if named and connected and named[1].lower() != connected.lower():  # adlfs would use the other in silence
            raise InputError(
                f"Cannot open {self.url}: AZURE_STORAGE_CONNECTION_STRING is for the account {connected}. "
                f"Give one for {named[1]}, or unset it."
            )
        fs._strip_protocol = _container_and_name
        # The client's retries would hide an outage for over a minute. adlfs has no option for them.
        config = fs.service_client._config
        config.retry_policy.total_retries = 0
        config.transport.connection_config.timeout = CONNECT_SECONDS
        config.transport.connection_config.read_timeout = READ_SECONDS
        return fs

    def version(self) -> str:
        # The whole of `info` would also change when the blob is read, where the account tracks that.
        return f"{self.url}#{self.filesystem().info(self.url).get('etag')}"

    def write_whole(self, content: bytes) -> None:
        self._call("upload_blob", content, overwrite=True)

    def write_parts(self, parts: Iterator[bytes]) -> None:
        blocks = [self._stage(part) for part in parts]
        self.retry_part(lambda: self._call("commit_block_list", blocks))

    def create(self, content: bytes) -> None:
        from azure.core.exceptions import ResourceExistsError

        try:
            self._call("upload_blob", content, overwrite=False)
        except ResourceExistsError:
            raise FileExistsError(self.url) from None

    def copy_to(self, url: str) -> None:
        super().copy_to(url)  # which only starts the copy
        target = AzureStore(url, self.endpoint)
        while (copy := target._call("get_blob_properties").copy).status == "pending":
            time.sleep(0.5)
        if copy.status != "success":
            raise ConnectionError(f"the copy ended as {copy.status}: {copy.status_description}")

    def _stage(self, part: bytes) -> str:
        block = secrets.token_hex(16)
        self.retry_part(lambda: self._call("stage_block", block, part))
        return block

    def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        from fsspec.asyn import sync

        fs = self.filesystem()
        container, name, _ = fs.split_path(self.url)
        try:
            blob = fs.service_client.get_blob_client(container, name)
            return sync(fs.loop, getattr(blob, method), *arguments, **options)
        except Exception as error:
            # Staged blocks are dropped when another writer replaces the blob.
            if getattr(error, "error_code", None) in ("ContainerNotFound", "InvalidBlockList"):
                raise FileNotFoundError(self.url) from None
            raise

    def refuses_credentials(self, error: Exception) -> bool:
        from azure.core.exceptions import ClientAuthenticationError, ServiceRequestError, ServiceResponseError

        is_outage = has_cause(error, ServiceRequestError, ServiceResponseError)
        return super().refuses_credentials(error) or (has_cause(error, ClientAuthenticationError) and not is_outage)


def _container_and_name(url: str) -> str:
    """Replaces adlfs's own reading of a URL, which drops a final `?` and all that follows a `#`."""
    return re.sub(r"^\w+://(?:([^/@]+)@[^/]+|[^/]+\.dfs\.core\.windows\.net)?", r"\1", url).lstrip("/")
