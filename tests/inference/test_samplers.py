import copy

from mdlm.inference.samplers import resolve_sampler
from mdlm.sampling.rules.less import Less
from mdlm.sampling.rules.uniform import Uniform

RECIPE = {"name": "less", "top_k": 5, "less": {"threshold": 0.5, "patience": 1, "top_k": 6}}


def settings(spec, *names, **overrides):
    resolved = resolve_sampler(spec, RECIPE, overrides).settings()
    return [resolved[name] for name in names]


def test_later_settings_win():
    names = "threshold", "patience", "top_k"
    assert settings(None, *names) == settings("less:frontier", *names) == [0.5, 1, 6]
    assert settings("less:published", *names) == [0.75, 2, 6]
    assert settings("less:published", *names, patience=7) == [0.75, 7, 6]
    assert settings("klass", *names) == [0.9, 2, 5]
    assert settings("ancestral", "temperature") == [1.0]


def test_a_config_file_names_a_sampler_and_its_settings(tmp_path):
    (tmp_path / "fast.py").write_text(
        "from ml_collections import ConfigDict\n"
        "def get_config(variant='klass'):\n"
        "    return ConfigDict({'name': variant, 'threshold': 0.3, 'steps': 4})\n"
    )
    assert settings(f"{tmp_path}/fast.py", "threshold", "steps", "max_kl", steps=9) == [
        0.3,
        9,
        0.01,
    ]
    assert settings(f"{tmp_path}/fast.py:less", "threshold", "patience") == [0.3, 1]


def test_a_named_commit_rule_replaces_a_default_one_with_its_settings():
    recipe = RECIPE | {"asrd": {"threshold": 0.7, "max_remasks": 4}}
    for spec, names, threshold in [
        ("asrd", ["threshold", "asrd"], 0.7),
        ("asrd+reflect", ["threshold", "asrd", "reflect"], 0.7),
        ("less+asrd+reflect", ["less", "asrd", "reflect"], 0.5),
        ("asrd:pass+klass", ["asrd", "klass"], 0.9),
    ]:
        sampler = resolve_sampler(spec, recipe, {})
        assert [rule.name for rule in sampler.rules[2:]] == names
        assert (sampler.settings()["threshold"], sampler.settings()["max_remasks"]) == (
            threshold,
            4,
        )


def test_the_arguments_of_a_rule_instance_win_over_presets_and_the_recipe():
    recipe = RECIPE | {"temperature": 0.7}

    def temperatures(rule, **overrides):
        rules = resolve_sampler(rule, recipe, overrides).rules
        return {each.temperature for each in rules if hasattr(each, "temperature")}

    assert temperatures(Uniform()) == {0.7}
    assert temperatures(Uniform(temperature=0.0)) == {0.0}
    assert temperatures(copy.deepcopy(Uniform(temperature=0.3))) == {0.3}
    assert temperatures(Uniform(temperature=0.3), temperature=0.5) == {0.5}
    assert settings(Less(threshold=0.6), "threshold", "top_k") == [0.6, 5]


def test_a_rules_section_of_the_recipe_reaches_no_other_rule():
    recipe = RECIPE | {"asrd": {"verify_threshold": 0.99}}
    sampler = resolve_sampler("asrd:pass+wino", recipe, {})
    asrd, wino = sampler.rules[-2:]
    assert (asrd.verify_threshold, wino.verify_threshold) == (0.99, 0.9)
    assert sampler.settings()["asrd.verify_threshold"] == 0.99
    both = resolve_sampler("asrd:pass+wino", recipe, {"verify_threshold": 0.5}).rules[-2:]
    assert [rule.verify_threshold for rule in both] == [0.5, 0.5]
