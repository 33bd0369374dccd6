"""Google Cloud Storage, through gcsfs."""

import functools
import inspect
from collections.abc import Iterable
from typing import IO, Any

from train_entry.errors import PodtrainError
from train_entry.storage.failures import causes, has_cause, http_status
from train_entry.storage.stores.base import CHUNK, CONNECT_SECONDS, READ_SECONDS, Bytes, Store, write_or_discard


class GcsStore(Store):
    """The store for gs:// URLs. It leaves retries to podtrain, and retries an upload chunk by chunk."""

    extra = "gcs"
    credentials_advice = "for GCS, the file in GOOGLE_APPLICATION_CREDENTIALS or workload identity; "
    credential_file_variables = ("GOOGLE_APPLICATION_CREDENTIALS",)

    def options(self) -> dict[str, Any]:
        import aiohttp

        return {"requests_timeout": aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=READ_SECONDS)}

    def filesystem(self) -> Any:
        fs = super().filesystem()
        # gcsfs retries for half a minute, even with wrong credentials, then logs a traceback. No option turns that off.
        fs._request = functools.partial(inspect.unwrap(type(fs)._request), fs)
        return fs

    def version(self) -> str:
        return f"{self.url}#{self.filesystem().info(self.url).get('generation')}"

    def open(self) -> IO[bytes]:
        # The default cache reads in the background, and logs a traceback for each failure.
        return self.filesystem().open(self.url, "rb", block_size=CHUNK, cache_type="readahead")

    def write(self, pieces: Iterable[Bytes]) -> None:
        file = self.filesystem().open(self.url, "wb", block_size=2 * CHUNK)
        send = file._upload_chunk

        def send_once(final: bool) -> Any:
            try:
                return send(final=final)
            except Exception as error:
                if http_status(error) == 410:
                    raise FileNotFoundError(self.url) from error
                raise

        # A chunk stays in the file's buffer until GCS has confirmed it, and GCS ignores bytes that it has already.
        file._upload_chunk = lambda final=False: self.retry_part(lambda: send_once(final))
        write_or_discard(file, pieces)

    def refuses_credentials(self, error: Exception) -> bool:
        from google.auth.exceptions import GoogleAuthError

        # gcsfs turns status 403 into a plain OSError.
        is_forbidden = isinstance(error, OSError) and str(error).startswith("Forbidden")
        return super().refuses_credentials(error) or is_forbidden or has_cause(error, GoogleAuthError)

    def lasting_failure(self, error: Exception) -> PodtrainError | None:
        import ssl

        from google.auth.exceptions import TransportError

        # gcsfs reports status 401 for an outage of the server that gives out tokens.
        is_outage = has_cause(error, TransportError) or any(getattr(each, "retryable", False) for each in causes(error))
        if is_outage and not has_cause(error, ssl.SSLCertVerificationError):
            return None
        return super().lasting_failure(error)
