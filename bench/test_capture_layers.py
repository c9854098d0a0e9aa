"""Captures the layers of tiny models with random weights."""

import importlib.util
import io
import tempfile
import unittest
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

if not all(map(importlib.util.find_spec, ["torch", "transformers", "PIL"])):
    raise unittest.SkipTest("needs torch, transformers and pillow")

import tokenizers
import torch
import transformers
from PIL import Image

import capture_layers
import layers
from cases import Shape

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


class Capture(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.out, self.stderr = Path(folder.name), io.StringIO()
        config = transformers.LlamaConfig(vocab_size=4, num_key_value_heads=2, **SIZES)
        self.llama = transformers.AutoModel.from_config(config)
        self.llama.save_pretrained(self.out / "llama")
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(self.out / "llama")

    def main(self, model: str, *arguments: str) -> str:
        command = ["capture_layers.py", f"--out={self.out}", f"--model={self.out / model}", *arguments]
        with patch("sys.argv", command), redirect_stderr(self.stderr), redirect_stdout(io.StringIO()) as stdout:
            capture_layers.main()
        return stdout.getvalue()

    def test_a_decoder_s_layer_has_its_values_mask_and_scale(self) -> None:
        printed, path = self.main("llama", "--tokens=12", "--dtype=f32"), self.out / "llama-00.safetensors"
        self.assertIn(f"ferroflash run --input {path} --scale 0.353553391 --causal\n", printed)
        self.assertEqual(layers.shape(path), Shape(1, 12, 12, 4, 2, 8, 8, True, scale=8**-0.5))
        first = self.llama.layers[0]
        values = first.self_attn.v_proj(first.input_layernorm(self.llama.embed_tokens.weight[0]))
        torch.testing.assert_close(layers.tensors(path, "cpu")[2][0, 5].flatten(), values)

    def test_an_image_model_s_chosen_layer_has_no_mask(self) -> None:
        config = transformers.ViTConfig(image_size=32, **SIZES)
        transformers.AutoModel.from_config(config).save_pretrained(self.out / "vit")
        (self.out / "vit/preprocessor_config.json").write_text('{"image_mean": [0.5, 0.4, 0.3], "image_std": 0.5}')
        Image.new("RGB", (50, 40), "teal").save(self.out / "photo.png")
        self.main("vit", f"--image={self.out / 'photo.png'}", "--pixels=32", "--layers=1")
        (path,) = self.out.glob("*.safetensors")
        self.assertEqual((path.stem, layers.shape(path)), ("vit-01", Shape(1, 5, 5, 4, 4, 8, 8, scale=8**-0.5)))

    def test_bad_input_is_named(self) -> None:
        for argument, cause in [
            ("--layers=2", "expected 0 to 1"),
            ("--pixels=32", "reads input_ids"),
            (f"--text={self.out / 'absent'}", "cannot read --text"),
        ]:
            with self.subTest(argument):
                self.assertRaisesRegex(SystemExit, "2", self.main, "llama", "--tokens=4", argument)
                self.assertIn(cause, self.stderr.getvalue().splitlines()[-1])
