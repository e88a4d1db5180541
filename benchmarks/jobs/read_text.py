"""rapidocr reads five pages."""

import json

from PIL import Image, ImageDraw, ImageFont
from rapidocr import RapidOCR

engine, answers = RapidOCR(params={"Global.log_level": "error"}), []
for page in range(5):
    image = Image.new("RGB", (700 + 50 * page, 500), "white")
    for line in range(8):
        text = f"Invoice {1000 + 37 * line + page} is due on day {line + 1}" + " now" * (line % 3)
        font = ImageFont.load_default(26)
        ImageDraw.Draw(image).text((30, 25 + 55 * line), text, "black", font)
    result = engine(image)
    answers.append([result.txts, result.scores])
print(json.dumps(answers))
