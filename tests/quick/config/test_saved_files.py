"""Files as editors, Windows and macOS save them mean what clean ones do."""

import re
import unicodedata

import pytest
from support import NO_OP, undeterred

from undeterred import client
from undeterred.config import load_config
from undeterred.errors import InvalidConfigurationException

SITE = """\
defaults:
  project: Vidéo
templates:
  été:
    labels: [référence]
"""
CONFIG = f"""\
name: Café
entrypoint: {NO_OP}
searcher: {{name: single, metric: validation_error, max_length: {{batches: 4}}}}
hyperparameters:
  encodeur: {{durée: 3, lr: 5e-4}}
  décodeur: {{durée: 3, lr: 0.1}}
"""
WITH_ANCHORS = CONFIG.replace("encodeur: ", "encodeur: &base ").replace(
    "{durée: 3, lr: 0.1}", "{<<: *base, lr: 0.1}"
)


def decomposed(text):
    return unicodedata.normalize("NFD", text)


def by_notepad(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


@pytest.fixture
def save(tmp_path, monkeypatch):
    def save(encode, config):
        folder = tmp_path / decomposed("Mes expériences (2)")
        folder.mkdir(exist_ok=True)
        (site := tmp_path / "site file.yaml").write_bytes(encode(SITE))
        monkeypatch.setenv("UNDETERRED_SITE", str(site))
        (path := folder / "my config.yaml").write_bytes(encode(config))
        return path

    return save


def test_a_config_and_a_site_file_mean_the_same_however_saved(save):
    override = "hyperparameters.décodeur.durée=4"
    clean = load_config(save(str.encode, CONFIG), [override], "été")
    assert clean.written["hyperparameters"]["décodeur"] == {"durée": 4, "lr": 0.1}
    assert load_config(save(by_notepad, WITH_ANCHORS), [override], "été") == clean


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_site_file_in_another_encoding_is_named_with_the_remedy(save, encoding):
    path = save(lambda text: text.encode(encoding if text is SITE else "utf-8"), CONFIG)
    with pytest.raises(InvalidConfigurationException, match=r"site file\.yaml:\d: .* it as UTF-8"):
        load_config(path)


def test_accents_that_code_or_a_file_may_share_are_kept_as_written_with_a_warning(load):
    loaded = load(decomposed("name: Café\ndata:\n  root: données\n  durée: 1"))
    assert loaded.config.name == "Café"
    assert loaded.config.data == {"root": decomposed("données"), decomposed("durée"): 1}
    assert [warning.partition(" has an accent stored apart")[0] for warning in loaded.warnings] == [
        "exp.yaml:3: data.root",
        decomposed("exp.yaml:4: data.durée"),
    ]


def test_all_of_it_at_once_runs_and_is_found_by_typed_names(save):
    def with_pasted_names(text):
        return by_notepad(re.sub("Café|Vidéo|référence", lambda name: decomposed(name[0]), text))

    undeterred("run", save(with_pasted_names, WITH_ANCHORS), "--template", "été")
    typed = "name = 'Café' and project = 'Vidéo' and labels contains 'référence'"
    (trial,) = client.find_trials(f"{typed} and hparams.décodeur.durée = 3 and state = 'completed'")
    assert trial.hparams["encodeur"] == {"durée": 3, "lr": 5e-4}
