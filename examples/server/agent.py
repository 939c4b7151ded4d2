"""An agent for LangGraph's server. Its model is scripted, so it needs no key: put yours in its place."""

from itertools import repeat

from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel

from delta_savers import with_delta

model = GenericFakeChatModel(messages=repeat("Noted."))
graph = with_delta(create_agent(model))
