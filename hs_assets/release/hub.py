"""Push a released draft and its card to a model hub."""

from collections.abc import Iterator
from contextlib import contextmanager

from hs_assets.recipe.release import ReleaseSettings
from hs_assets.registry.warm_start import FILES, local_copy
from hs_assets.store.artifacts import Artifact
from hs_assets.store.paths import CARD_FILE
from hs_assets.utils.errors import UserError, first_line
from hs_assets.utils.secrets import redact

WITHDRAWN_CARD = "# Withdrawn\n\nThe draft that was here has been withdrawn, and no other is released.\n"


def push(settings: ReleaseSettings, draft: Artifact, card: str, message: str) -> None:
    """Put the draft and its card in the repository, in one commit."""
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi()
    repository = settings.push or ""
    with _reaching(repository):
        api.create_repo(repository, private=settings.private, exist_ok=True)
        if settings.private and not api.model_info(repository).private:  # one that exists keeps its visibility
            raise UserError(
                f"{repository} is public, so nothing was pushed. Make it private, or set release.private: false."
            )
        with local_copy(draft) as folder:
            files = [CommitOperationAdd(name, str(folder / name)) for name in FILES]
            api.create_commit(
                repository, [*files, CommitOperationAdd(CARD_FILE, card.encode())], commit_message=message
            )


def withdraw(repository: str, message: str) -> None:
    """Take the draft out of the repository, in one commit, if it holds one. Its history keeps the files."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    api = HfApi()
    with _reaching(repository):
        files = [CommitOperationDelete(name) for name in FILES if api.file_exists(repository, name)]
        if files:
            card = CommitOperationAdd(CARD_FILE, WITHDRAWN_CARD.encode())
            api.create_commit(repository, [*files, card], commit_message=message)


@contextmanager
def _reaching(repository: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the client, its HTTP library and its uploader each have errors of their own
        raise UserError(
            f"Cannot push to {repository}: {redact(first_line(error))}. Check release.push, and that HF_TOKEN holds a "
            "token that may write there."
        ) from None
