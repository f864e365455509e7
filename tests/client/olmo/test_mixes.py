"""OLMo-core's built-in mixes, by name, over a local folder of tiny files."""

from pathlib import Path

import numpy as np
import pytest
from olmo_core.data import DataMix, TokenizerName

import shardwire

OPTIONS = {"format": "tokens", "dtype": "uint32", "eos_token_id": 0}


@pytest.mark.parametrize("tokenizer", [TokenizerName.dolma2, "acme/tok"])  # the first is renamed
def test_a_built_in_mix_has_the_files_and_labels_of_olmo_core(tmp_path, tokenizer):
    mix = DataMix.v3_small_ppl_validation
    paths, labels = mix.build(str(tmp_path), tokenizer)
    for number, path in enumerate(paths, 1):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        np.array([number, 0], np.uint32).tofile(path)
    for name in (mix, mix.value):
        source = shardwire.open(name, mix_base_dir=tmp_path, tokenizer=tokenizer, **OPTIONS)
        assert [record["input_ids"][0] for record in source] == list(range(1, len(paths) + 1))
        assert list(source.split_by_label()) == list(dict.fromkeys(labels))


def test_a_misspelt_mix_gets_the_nearest_name(tmp_path):
    with pytest.raises(shardwire.ConfigError, match="did you mean 'dolma17'"):
        shardwire.open("dolma7", mix_base_dir=tmp_path, tokenizer="t", **OPTIONS)
