"""What a person says went wrong, and what they say helped."""

import pytest

from tests.diagnosis.logs import STARTED, codes, explain, traceback


def kinds(*report):
    explanation = explain(*report)
    return [item.code for item in (*explanation.findings, *explanation.notes)]


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("The second turn yields corrupted tokens.", "silent-wrong-output"),
        ("Replies become repetitive after an hour.", "silent-wrong-output"),
        ("NaN in the last layer on an L4", "silent-wrong-output"),
        ("Accuracy collapses with two GPUs", "silent-wrong-output"),
        ("The engine hung without any error.", "hang"),
        ("It was fine last month and now stops responding.", "hang"),
        ("The worker is OOM-killed, and the client hangs.", "out-of-memory"),
        ("With unified memory the whole host freezes.", "out-of-memory"),
        ("This scheme is not supported on Turing.", "wrong-arch-kernel"),
        ("The Marlin MoE kernel aborts at the first request.", "backend-failure"),
        ("The server won't start. It gives wrong answers elsewhere.", "silent-wrong-output"),
        ("JIT compilation fails in the new image.", "flashinfer-jit-toolchain"),
        ("The server won't start.\nIt picks the Marlin MoE kernel.", "backend-failure"),
        ("The server won't start.", "error-not-shown"),
    ],
)
def test_a_symptom(words, code):
    assert kinds(words) == [code]


@pytest.mark.parametrize(
    "words",
    [
        "After changing the port I see this log.",
        "Failed to probe the Marlin MoE kernel",
        "My tool parser leaves empty content.",
        "My soak test had 0 empty responses.",
        "My benchmark was a hang, now passes.",
        "I saw no hangs, and no wrong answers.",
        "My server ran for a week without any crashes or hangs.",
        "I am asking whether it hangs with more users.",
        "My GSM8K accuracy is 0.91, and garbage collection is off.",
    ],
)
def test_words_that_tell_of_no_fault(words):
    assert kinds(words, STARTED) == []


def test_a_models_answer_further_down_is_no_report():
    assert kinds(STARTED, "The wrong answer is B.") == []
    assert kinds(STARTED, "Output:    ' I think that it hangs, and gives garbage'") == []


def test_a_logged_error_comes_before_a_symptom():
    assert codes("My server hangs.", *traceback("KeyError: 3", "a.py:f:g()")) == []


def test_the_moment_that_a_sentence_names_does_not_hide_the_error():
    assert codes("My server fails during CUDA graph capture.", "LLVM ERROR: odd") == ["triton-compile-failure"]


def test_the_report_places_an_error_that_has_no_frames():
    (found,) = explain("FlashInfer's MoE kernel fails for me.", "RuntimeError: tactic 9 is invalid").findings
    assert found.evidence == ["RuntimeError: tactic 9 is invalid"]
    assert "--moe-backend triton" in found.steps[0]


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        ("It worked in 0.21.0.", "with vLLM 0.21.0"),
        ("My workaround is `--block-size 64`.", "with `--block-size 64`"),
        ("It works without `--enable-dbo`.", "without `--enable-dbo`"),
        ("My workaround, `--block-size 64`, does not help.", None),
        ("It worked with FlashInfer 0.11.0.", None),
        ("It works with `HF_TOKEN=hunter2hunter2`.", None),
    ],
)
def test_what_the_report_says_works_is_passed_on(words, cure):
    steps = explain(f"My server hangs. {words}").findings[0].steps
    expected = [f"The report itself says that it works {cure}."] * bool(cure)
    assert [step for step in steps if step.startswith("The report")] == expected
