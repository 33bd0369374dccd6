"""The queue of uploads, when another attempt has taken the run."""

from unittest import mock

import pytest

from train_entry.checkpointing.background import BackgroundQueue
from train_entry.errors import InputError, Superseded


@pytest.mark.parametrize(("takeover", "raised"), [(Superseded("taken"), Superseded), (None, InputError)])
def test_an_upload_whose_file_the_next_leader_has_pruned_counts_as_a_takeover(takeover, raised):
    folder = mock.Mock(**{"attempts.check_current.side_effect": takeover})
    queue = BackgroundQueue(folder, "00001-abcdef", mock.Mock(), defers_takeover=True)
    queue.submit("checkpoint", mock.Mock(side_effect=InputError("the file is gone")))
    with pytest.raises(raised):
        queue.wait_for_all()
    queue.close()
