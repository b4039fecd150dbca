"""A LangGraph graph that remembers. Run `acp-host chat --backend counting_graph:graph`."""

from langgraph.graph import START, MessagesState, StateGraph


def count(state: MessagesState):
    return {"messages": [("ai", f"I have {len(state['messages'])} messages.")]}


graph = StateGraph(MessagesState).add_node(count).add_edge(START, "count").compile(name="counter")
