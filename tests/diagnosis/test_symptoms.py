"""What a person says went wrong, and what they say helped."""

import pytest

from tests.diagnosis.logs import STARTED, codes, explain, logged, traceback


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
        ("MMLU falls by half on our B200.", "silent-wrong-output"),
        ("The kernel writes all zeros.", "silent-wrong-output"),
        ("Draft acceptance is 0% here.", "silent-wrong-output"),
        ("回答是乱码", "silent-wrong-output"),
        ("Warm-up does not finish.", "hang"),
        ("Both cards sit at 100% and make no progress.", "hang"),
        ("RAM grows until the kernel kills it.", "out-of-memory"),
        ("We see Xid 31 twice a day.", "illegal-memory-access"),
        ("One worker segfaults.", "fatal-signal"),
        ("I have no clue why the engine hangs.", "hang"),
        ("If I add a second card the replies are garbage.", "silent-wrong-output"),
        ("The crash was fixed, but now it hangs.", "hang"),
        ("It hangs, which is fixed by --enforce-eager.", "hang"),
        ("It hangs. With --enforce-eager it works now.", "hang"),
        ("My server crashes with MTP on.", "feature-failure"),
        ("[Bug]: Marlin and Qwen3 on a T4", "backend-failure"),
        ("[Bug]: Qwen3 on a T4", "error-not-shown"),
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
        "The illegal memory access is fixed on main.",
        "We saw no illegal memory access in a week.",
        "Previously it died with no kernel image.",
        "I got gibberish in May. After upgrading it works.",
        "That solved the deadlock for us.",
        "The crash no longer occurs.",
        "I set this to avoid the hang.",
        "Failed requests:   0",
        "The patch resolves it: no `KeyError: 3`.",
        "[Bug]: FlashInfer's MoE is slower than Triton's",
        "My GSM8K accuracy is 0.91, and garbage collection is off.",
    ],
)
def test_words_that_tell_of_no_fault(words):
    assert kinds(words, STARTED) == []


@pytest.mark.parametrize(
    ("topic", "code"),
    [
        ("a kernel with 128 KB of shared memory", "out-of-shared-memory"),
        ("an image that has no nvcc", "flashinfer-jit-toolchain"),
        ("a wheel that lacks sm_110", "no-kernel-image-extension"),
        ("CUDA graph capture", "cuda-graph-capture"),
        ("Inductor", "compile-failure"),
        ("NCCL", "nccl-failure"),
        ("Transformers 5.3", "package-mismatch"),
    ],
)
def test_a_topic_names_the_kind_of_a_complaint_and_is_none_itself(topic, code):
    assert kinds(f"My start fails with {topic}.") == [code]
    assert kinds(f"I have a question about {topic}.") == []


def test_a_cause_that_rests_on_words_says_so():
    assert "words alone" in explain("My start fails in Inductor.").findings[0].caution


def test_an_environment_without_a_log_is_no_unfinished_start():
    assert kinds("```", "vLLM Version : 0.20.0", "vllm serve a/b", "```") == []


def test_an_engine_that_ends_in_a_shutdown_did_not_crash():
    died, stopping = logged("ERROR", "Engine core proc EngineCore died unexpectedly"), "INFO:     Shutting down"
    assert explain(STARTED, stopping, died).unrecognised is None
    assert explain(STARTED, died, stopping).unrecognised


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
        ("It does unless I pass --no-async-scheduling.", "with `--no-async-scheduling`"),
        ("This is a regression from 0.19.1.", "with vLLM 0.19.1"),
        ("\n## Workaround\n- NCCL_ALGO=Ring", "with `NCCL_ALGO=Ring`"),
        ("It worked with FlashInfer 0.11.0.", None),
        ("It works with `HF_TOKEN=hunter2hunter2`.", None),
    ],
)
def test_what_the_report_says_works_is_passed_on(words, cure):
    steps = explain(f"My server hangs. {words}").findings[0].steps
    expected = [f"The report itself says that it works {cure}."] * bool(cure)
    assert [step for step in steps[:1] if step.startswith("The report")] == expected
