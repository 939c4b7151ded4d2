"""The README's plot of bytes against turns."""

from matplotlib.figure import Figure


def draw(curves, path):
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for label, sizes in curves.items():
        megabytes = [size / 1e6 for size in sizes.values()]
        axes.plot(list(sizes), megabytes, marker=".", label=f"{label}: {megabytes[-1]:,.1f} MB")
    axes.set(xlabel="turns", ylabel="MB (log scale)", yscale="log", title="One chat thread in SQLite")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)
