"""What other libraries choose after the import."""

import sys

import pytest
import safetensors.torch
import torch
from helpers import ROOT, U, assert_same, data, ordinary_results, run, run_script

from torch_unimem import audit


def test_ordinary_programs_give_the_same_results_with_the_import():
    expected = ordinary_results("cpu")
    assert len(expected) >= 12
    assert ordinary_results("cpu", "torch_unimem") == expected


UNASKED = """
    import late_engine, tempfile
    import accelerate, lightning, peft, sentence_transformers, transformers
    from diffusers.utils import torch_utils

    MODEL = "sentence-transformers/all-MiniLM-L6-v2"
    folder, found = tempfile.TemporaryDirectory(), {}
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=4, n_positions=4)
    rows = [{"input_ids": torch.arange(4), "labels": torch.arange(4)}] * 2
    for precision in ("bf16", "fp16"):
        model = transformers.GPT2LMHeadModel(config)
        note = lambda _, __, out: found.update({precision: str(out.dtype)})
        model.lm_head.register_forward_hook(note)
        options = {precision: True, "max_steps": 1, "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder.name, **options)
        transformers.Trainer(model, arguments, train_dataset=rows).train()
    model.save_pretrained(folder.name)
    pipeline = transformers.pipeline("feature-extraction", MODEL)
    encoder = sentence_transformers.SentenceTransformer(MODEL)
    assert len(pipeline("One")[0][0]) == len(encoder.encode("One"))
    found["devices"] = [
        torch.device(device).type
        for device in (
            model.device,
            pipeline.model.device,
            encoder.device,
            type(model).from_pretrained(folder.name, device_map="auto").device,
            lightning.Trainer(logger=False).accelerator.name(),
            peft.utils.infer_device(),
            torch_utils.get_device(),
        )
    ]
    found["memories"] = len(accelerate.utils.get_max_memory())
    print()
    print(json.dumps(found))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the late engine needs memfd")
def test_libraries_choose_unimem_on_a_gpu_engine():
    variables = {"PYTHONPATH": str(ROOT / "tests/support"), "TORCH_UNIMEM_ENGINE": ""}
    assert run_script(UNASKED, variables) == {
        "bf16": "torch.bfloat16",
        "fp16": "torch.float16",
        "devices": [U] * 7,
        "memories": 1,
    }


@pytest.mark.parametrize("device", [U, "unimem:0", torch.device(U)])
def test_safetensors_loads_onto_the_device_by_name(device, tmp_path):
    safetensors.torch.save_file({"w": data(3)}, tmp_path / "file")
    assert isinstance(safetensors.safe_open(tmp_path / "file", "pt"), safetensors.safe_open)
    with audit(forbid_copies=True):
        assert_same(safetensors.torch.load_file(tmp_path / "file", device)["w"], data(3))


@pytest.mark.parametrize(("value", "adapted"), [("off", False), (" PEFT, safetensors", True)])
def test_adapters_can_be_switched(value, adapted):
    body = "import safetensors; print(json.dumps(type(safetensors.safe_open) is not type))"
    assert run_script(body, {"TORCH_UNIMEM_ADAPTERS": value}) == adapted


def test_an_unknown_adapter_is_named():
    done = run("-c", "import torch_unimem", env={"TORCH_UNIMEM_ADAPTERS": "keras"})
    assert "'keras' in TORCH_UNIMEM_ADAPTERS" in done.stderr


def test_the_tracing_onnx_exporter_writes_a_graph_of_the_input(tmp_path):
    from onnx.reference import ReferenceEvaluator

    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(
            torch.nn.Conv1d(2, 1, 1), torch.nn.Flatten(), torch.nn.GRUCell(3, 2)
        )

    path = str(tmp_path / "model.onnx")
    torch.onnx.export(model().to(U), (data(1, 2, 3).to(U),), path, input_names=["x"], dynamo=False)
    (found,) = ReferenceEvaluator(path).run(None, {"x": data(1, 2, 3, seed=1).numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model()(data(1, 2, 3, seed=1)))


RESUMED = """
    import transformers
    torch_unimem.redirect()
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=8, n_positions=8)
    rows = [{{"input_ids": torch.arange(8), "labels": torch.arange(8)}}] * 8
    options = dict(max_steps=4, save_steps=2, learning_rate=0.1, report_to=[], disable_tqdm=True)

    def train(checkpoint):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config)
        arguments = transformers.TrainingArguments({folder!r}, **options)
        transformers.Trainer(model, arguments, train_dataset=rows).train(checkpoint)
        assert model.lm_head.weight.is_unimem
        return model.lm_head.weight.tolist()

    found = [train(None), train({folder!r} + "/checkpoint-2")]
    print()
    print(json.dumps(found))
"""


def test_a_resumed_trainer_draws_the_same_dropout_masks(tmp_path):
    whole, resumed = run_script(RESUMED.format(folder=str(tmp_path)))
    assert resumed == whole


@pytest.mark.parametrize("we_come_first", [True, False])
def test_a_quantizer_with_no_device_map_chooses_unimem(we_come_first):
    body = """
        from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer as Quantizer
        import json, torch_unimem
        torch_unimem.redirect()
        quantizer = object.__new__(Quantizer)
        maps = [quantizer.update_device_map(given) for given in (None, {"": "cpu"})]
        print(json.dumps([str(found[""]) for found in maps]))
    """
    assert run_script(body, backend=we_come_first) == ["unimem:0", "cpu"]


def test_tf32_and_a_pipelines_device_map_take_cuda(tmp_path):
    body = f"""
        torch_unimem.redirect()
        from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
        from transformers import TrainingArguments

        blocks = dict(down_block_types=["DownBlock2D"], up_block_types=["UpBlock2D"])
        unet = UNet2DModel(8, block_out_channels=[32], **blocks)
        DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder := {str(tmp_path)!r})
        loaded = DDPMPipeline.from_pretrained(folder, device_map="cuda")
        arguments = TrainingArguments(folder, tf32=True, report_to=[])
        print(json.dumps([loaded.unet.device.type, arguments.device.type]))
    """
    assert run_script(body) == ["unimem", "unimem"]


def test_an_offloaded_cache_gives_the_cpus_tokens():
    expected, found = run_script("""
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=99, num_hidden_layers=3, **sizes))
        generate = lambda **how: model.generate(
            torch.arange(3, 7, device=model.device)[None], max_new_tokens=6, **how
        ).tolist()
        expected = generate()
        model.to("unimem")
        print(json.dumps([expected, generate(cache_implementation="offloaded")]))
    """)
    assert found == expected
