"""The Hugging Face hub: from a model's name to a commit."""

from pathlib import Path

from train_entry.errors import InputError, first_line


def hub_commit(name: str, revision: str | None, key: str) -> str:
    """The commit that `revision` names now or, without a network, named when it was last downloaded."""
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    failure: Exception | None = None
    for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        try:
            return Path(hf_hub_download(name, file, revision=revision)).parent.name
        except errors.GatedRepoError:
            raise InputError(
                f"{key}: {name} is gated. Accept its terms on the hub, and set HF_TOKEN (in pods: cluster.secrets)."
            ) from None
        except errors.RevisionNotFoundError:
            raise InputError(f"{key}: {name} has no revision {revision!r}. Check model.revision.") from None
        except errors.EntryNotFoundError as error:
            failure = failure or error
            if isinstance(error, errors.LocalEntryNotFoundError):
                break
        except (OSError, ValueError, errors.HfHubHTTPError) as error:
            failure = error
            break
    assert failure
    raise InputError(
        f"{key}: {name} is no folder, and the hub does not give a model of that name. Check the spelling, the "
        f"network, and HF_TOKEN if it is private. ({first_line(failure)})"
    )
