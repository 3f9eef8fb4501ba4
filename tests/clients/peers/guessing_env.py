"""An OpenEnv server: guess the seed's last digit in two tries."""

import socket

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    digit: int


class Hint(Observation):
    text: str


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None):
        self.secret, self.tries = seed % 10, 2
        return Hint(text="Guess a digit.")

    def step(self, action, timeout_s=None):
        self.tries -= 1
        right = action.digit == self.secret
        return Hint(
            text="Higher." if action.digit < self.secret else "Lower.",
            reward=right - 0.25,
            done=right or not self.tries,
        )

    @property
    def state(self):
        return State()


listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
app = create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=2)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
