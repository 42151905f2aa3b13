"""The baseline: a mitmdump script that only enables response streaming."""


def responseheaders(flow):
    flow.response.stream = True
