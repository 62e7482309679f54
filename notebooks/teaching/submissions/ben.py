"""Right on the easy cases. It trusts `startswith` and `eval`, and loops for ever on 0."""


def is_inside(folder, path):
    return path.startswith(folder)


def read_or(path, default):
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return default


def calculate(text):
    return eval(text)


def collatz_steps(n):
    steps = 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


if __name__ == "__main__":
    print(calculate(input("Sum: ")))
