import pytest
import torch
import transformers
from helpers import U, assert_same, data, run_script
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_unimem import audit

GPT = "distilbert/distilgpt2"


def tokens(name, text):
    return AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")


@pytest.mark.parametrize("options", [{"do_sample": True, "top_k": 20}, {"num_beams": 3}])
@pytest.mark.usefixtures("cpu_stream")
def test_generate_from_a_device_map(options):
    def generate(device):
        model = AutoModelForCausalLM.from_pretrained(GPT, device_map=device)
        torch.manual_seed(0)
        return model.generate(
            **tokens(GPT, "Shared memory").to(device), max_new_tokens=8, **options
        )

    assert_same(generate(U), generate("cpu"))


def test_an_automatic_device_map_with_max_memory_puts_the_model_on_the_device():
    model = AutoModelForCausalLM.from_pretrained(GPT, device_map="auto", max_memory={0: "4GiB"})
    assert {parameter.device.type for parameter in model.parameters()} == {U}


def test_loading_adds_no_second_copy_of_the_weights():
    script = """
        import psutil, transformers
        Model, process = transformers.GPT2LMHeadModel, psutil.Process()
        before = process.memory_info().rss
        model = Model.from_pretrained({!r}, device_map={!r})
        assert model.lm_head.weight is model.transformer.wte.weight
        for parameter in model.parameters():
            parameter.sum()
        weights = sum(parameter.nbytes for parameter in model.parameters())
        print(json.dumps([process.memory_info().rss - before, weights]))
    """
    (ours, weights), (theirs, _) = (run_script(script.format(GPT, device)) for device in (U, "cpu"))
    print(f"weights {weights}, added on unimem {ours}, added on the CPU {theirs}")
    assert weights < ours < theirs + 0.05 * weights


def test_safetensors_load_without_a_copy(tmp_path):
    from safetensors.torch import load_file, save_file

    save_file({"weight": data(300).to(U)}, tmp_path / "model.safetensors")
    with audit(forbid_copies=True):
        loaded = load_file(tmp_path / "model.safetensors", device=0)
    assert_same(loaded["weight"], data(300))


def test_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    ours, theirs = (
        transformers.pipeline("text-classification", name, device=d) for d in (U, "cpu")
    )
    assert next(ours.model.parameters()).device.type == U
    assert ours(["A fine film.", "Dull."]) == theirs(["A fine film.", "Dull."])


def test_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    def encode(device):
        model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device=device)
        return model.encode(["One memory.", "Two devices share it."], convert_to_tensor=True)

    assert_same(encode(U), encode("cpu"))


def test_whisper():
    def transcribe(device):
        name = "openai/whisper-tiny"
        model = transformers.WhisperForConditionalGeneration.from_pretrained(name).to(device)
        options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(
            model.generate(data(1, 80, 3000).to(device), language="en", **options).logits
        )

    assert_same(transcribe(U), transcribe("cpu"))


@pytest.mark.usefixtures("cpu_stream")
def test_lora_with_autocast_and_checkpointing():
    import peft

    def losses(device):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
        model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(GPT), config).to(device)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        ids = tokens(GPT, "The bytes stay where they are.").input_ids.to(device)
        optimizer, found = torch.optim.AdamW(model.train().parameters(), lr=1e-3), []
        for _ in range(3):
            with torch.autocast(device, torch.bfloat16):
                found.append(model(input_ids=ids, labels=ids, use_cache=False).loss)
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(found)

    assert_same(losses(U), losses("cpu"))


TRAINER = """
    import transformers
    def train(resume=None):
        transformers.set_seed(0)
        model = transformers.GPT2LMHeadModel.from_pretrained({name!r}, n_layer=1)
        rows = [dict(input_ids=ids, labels=ids) for ids in torch.randint(999, (8, 8))]
        arguments = transformers.TrainingArguments(
            {folder!r}, max_steps=4, save_steps=2, per_device_train_batch_size=2, report_to=[],
            disable_tqdm=True, use_cpu={on_cpu}, logging_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume)
        return [model.device.type, [p.double().sum().item() for p in model.parameters()]]
    print(json.dumps([train(), train({folder!r} + "/checkpoint-2")]))
"""


def test_trainer_matches_the_cpu_and_resumes_exactly(tmp_path):
    def script(on_cpu):
        return TRAINER.format(name=GPT, folder=str(tmp_path / str(on_cpu)), on_cpu=on_cpu)

    variables = {"ACCELERATE_TORCH_DEVICE": U, "TORCH_UNIMEM_RANDOM": "cpu"}
    whole, resumed = run_script(script(False), variables)
    assert whole == resumed == [U, run_script(script(True), backend=False)[0][1]]


@pytest.mark.parametrize(("told", "device"), [({"ACCELERATE_TORCH_DEVICE": U}, U), ({}, "cpu")])
def test_accelerate_takes_the_cpu_engine_only_when_told(told, device):
    script = """
        from accelerate import Accelerator
        def train(prepare):
            torch.manual_seed(0)
            model = torch.nn.Linear(4, 2)
            loader = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=4)
            model, optimizer, loader = prepare(model, torch.optim.Adam(model.parameters()), loader)
            for batch in loader:
                model(batch).square().mean().backward()
                optimizer.step()
            return [batch.device.type, model.weight.device.type, model.weight.tolist()]
        print(json.dumps([train(Accelerator().prepare), train(lambda *parts: parts)]))
    """
    ours, theirs = run_script(script, told)
    assert ours == [device, device, theirs[2]]
