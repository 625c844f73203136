"""Builds the pretrained detector DETR as a C library, and runs `detect_objects.c` on a picture.

The library takes the bytes of a picture of any size. It resizes them, runs the network, keeps the
likely boxes and drops their duplicates. Without a file, the picture is a drawing of a stop sign.
It needs transformers, timm and torchvision.

    python examples/detect_objects.py [FOLDER [PICTURE]]
"""

import subprocess
import sys
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torchvision import ops
from transformers import DetrForObjectDetection

import fuseline
from c_program import compile_c

SIZE, LONGEST_SIDE, LEAST_SCORE = (480, 640), 2048, 0.7


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
        self.mean = nn.Buffer(255 * torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.deviation = nn.Buffer(255 * torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        height, width, _ = pixels.shape
        image = pixels.permute(2, 0, 1)[None].float()
        image = nn.functional.interpolate(image, SIZE, mode="bilinear")
        found = self.net((image - self.mean) / self.deviation)

        scores, labels = found.logits[0].softmax(1)[:, :-1].max(1)  # The last class is "nothing".
        boxes = ops.box_convert(found.pred_boxes[0], "cxcywh", "xyxy")
        boxes[:, 0::2] *= width
        boxes[:, 1::2] *= height
        likely = scores > LEAST_SCORE
        boxes, scores, labels = boxes[likely], scores[likely], labels[likely]
        kept = ops.batched_nms(boxes, scores, labels, 0.5)
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


def stop_sign() -> Image.Image:
    picture = Image.new("RGB", (700, 500), "skyblue")
    draw = ImageDraw.Draw(picture)
    draw.rectangle((0, 420, 700, 500), "green")
    draw.rectangle((292, 200, 308, 450), "grey")
    draw.regular_polygon((300, 170, 120), 8, fill="firebrick", outline="white", width=6)
    draw.text((300, 170), "STOP", "white", anchor="mm", font_size=72, stroke_width=2)
    return picture


def main(folder: Path, picture: Image.Image) -> None:
    model = Detector().eval().requires_grad_(False)
    height, width = (torch.export.Dim(n, min=2, max=LONGEST_SIDE) for n in ("height", "width"))
    program = fuseline.compile(model, dynamic_shapes={"pixels": {0: height, 1: width}})
    program.build(folder, "detector", example_inputs=torch.zeros(300, 400, 3, dtype=torch.uint8))

    names = model.net.config.id2label
    (folder / "labels.h").write_text("".join(f'"{names[n]}",\n' for n in range(len(names))))
    detect = compile_c(Path(__file__).with_suffix(".c"), folder, "detector")

    pixels = picture.convert("RGB").tobytes()
    words = [detect, str(picture.width), str(picture.height)]
    print(subprocess.check_output(words, input=pixels).decode(), end="")


if __name__ == "__main__":
    main(
        Path(sys.argv[1] if len(sys.argv) > 1 else "build/detect_objects"),
        Image.open(sys.argv[2]) if len(sys.argv) > 2 else stop_sign(),
    )
