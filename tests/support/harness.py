"""Local tasks for lm-eval."""

import functools
import json
import sys

QUESTIONS = [
    ("The capital of France is", ["Paris", "a banana", "Berlin"], 0),
    ("Water freezes at a temperature of", ["ninety degrees", "zero degrees", "noon"], 1),
    ("The quick brown fox jumps over the", ["moon", "spoon of it", "lazy dog"], 2),
    ("Two plus two makes", ["four", "five", "twenty-two"], 0),
]


def write_tasks(folder):
    """`choices` and `words`, for `--include_path`."""
    lines = (json.dumps({"q": q, "options": c, "label": i}) for q, c, i in QUESTIONS)
    (folder / "questions.jsonl").write_text("\n".join(lines))
    files = {"data_files": {"test": str(folder / "questions.jsonl")}, "cache_dir": str(folder)}
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "doc_to_text": "q",
    }
    choices = {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": "label",
    }
    words = {"output_type": "generate_until", "doc_to_target": "{{options[label]}}"}
    words["generation_kwargs"] = {"until": ["."], "max_new_tokens": 6, "do_sample": False}
    for name, fields, metric in [("choices", choices, "acc"), ("words", words, "exact_match")]:
        task = {"task": name, **shared, **fields, "metric_list": [{"metric": metric}]}
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return folder


def evaluate(folder, model, arguments, **options):
    import lm_eval
    from lm_eval.tasks import TaskManager

    import mdlm.eval.harness  # noqa: F401

    manager = TaskManager(include_path=str(write_tasks(folder)), include_defaults=False)
    options |= {"tasks": ["choices", "words"], "task_manager": manager, "bootstrap_iters": 0}
    return lm_eval.simple_evaluate(model, arguments, device="cpu", **options)


def command(flags):
    """`mdlm-lm-eval`, for a `Job`."""
    from lm_eval.tasks import TaskManager

    from mdlm.eval.harness import main

    # Indexing lm-eval's own tasks would take most of the test's time.
    TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
    sys.argv = ["mdlm-lm-eval", *flags]
    main()


def responses(report, task):
    return [each for sample in report["samples"][task] for each in sample["filtered_resps"]]
