"""Reasoning, a tool loop and structured output with OpenAI's SDK.

pip install openai
python examples/openai_sdk.py [http://HOST:PORT/v1]
"""

import json
import os
import sys
from typing import Any, Literal

import openai
import pydantic

client = openai.OpenAI(
    base_url=sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1",
    api_key=os.environ.get("MEKONG_API_KEY", "none"),
)
options: dict[str, Any] = {"model": client.models.list().data[0].id, "temperature": 0}

# The reasoning comes apart from the answer.
messages: list[Any] = [{"role": "user", "content": "What is 47 + 38?"}]
reply = client.chat.completions.create(messages=messages, reasoning_effort="low", **options).choices[0].message
print("Reasoning:", reply.reasoning)
print("Answer:", reply.content)


class Place(pydantic.BaseModel):
    city: str


# The model calls tools until it can answer.
tools = [{"type": "function", "function": {"name": "get_weather", "parameters": Place.model_json_schema()}}]
messages = [{"role": "user", "content": "What is the weather in Hanoi?"}]
while (
    reply := client.chat.completions.create(messages=messages, tools=tools, **options).choices[0].message
).tool_calls:
    messages.append(reply)
    for call in reply.tool_calls:
        print("Call:", call.function.name, json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "sunny, 31 C"})
print("Answer:", reply.content)


class Forecast(pydantic.BaseModel):
    sky: Literal["sunny", "cloudy", "rainy"]
    degrees: int = pydantic.Field(ge=-50, le=50)


# The reply can only be a valid Forecast.
completion = client.chat.completions.parse(messages=messages[:1], response_format=Forecast, **options)
print("Parsed:", repr(completion.choices[0].message.parsed))
