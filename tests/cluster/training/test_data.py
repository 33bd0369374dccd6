"""A data set that `submit` uploads, and shards that pods share through S3."""

import json
import shutil

import pytest

from tests.support.cases import sentences
from tests.support.data_sets import datasets

pytestmark = [pytest.mark.cluster, pytest.mark.long]


def test_two_pods_encode_a_saved_data_set_once_for_a_later_job(bench, tiny):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["no", "cat"])})

    def split(count):
        rows = [{"text": " ".join(words), "label": int("cat" in words)} for words in sentences(count, count)]
        return datasets.Dataset.from_list(rows, features)

    saved = bench.folder / "saved"
    datasets.DatasetDict(train=split(20_000), validation=split(50)).save_to_disk(saved)
    cache = bench.store / "shared-cache"
    values = {"task": "classification", "model": {"pretrained": shutil.copytree(tiny(), bench.folder / "tiny")}}
    values |= {"data": {"train": saved, "val": saved, "cache": cache.url}, "train": {"max_steps": 4}}

    def trained(name):
        job = bench.job(name, values, kind="job", nodes=2)
        job.submit("--wait").finish(0)
        return job, {file.url: file.version() for file in (cache / "*/*.safetensors").glob()}

    first, shards = trained("first")
    assert json.loads((first.output / "model/config.json").read())["id2label"] == {"0": "no", "1": "cat"}
    assert len(shards) == 4 and any("Tokenizing" in first.log(pod) for pod in first.pods().values())
    second, later_shards = trained("second")
    assert later_shards == shards and not any("Tokenizing" in second.log(pod) for pod in second.pods().values())
    assert (second.output / "model/model.safetensors").read() == (first.output / "model/model.safetensors").read()
