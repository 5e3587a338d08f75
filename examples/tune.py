"""Search over settings with Optuna: `python tune.py CONFIG TRIALS`. The log is prepared once, for all the trials.

It judges on the config's `data.valid`. Judge the winner on later pages, since the best of many trials is flattered.
"""

import sys

import optuna

import slaterank as sr


def tune(path: str, trials: int, prepared: str = "prepared") -> optuna.Study:
    sr.prepare(path, prepared)

    def log_loss(trial: optuna.Trial) -> float:
        trial.suggest_categorical("model.width", [32, 64, 128])
        trial.suggest_float("train.learning_rate", 0.001, 0.01, log=True)
        trial.suggest_float("train.weight_decay", 0.05, 1, log=True)
        config = sr.Config.load(path, [f"{key}={value}" for key, value in trial.params.items()])
        metrics = sr.evaluate(sr.train(config, prepared=prepared), config.data.valid)
        return metrics.filter(label=config.labels[-1], metric="logloss")["value"].item()

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(log_loss, trials)
    return study


if __name__ == "__main__":
    best = tune(sys.argv[1], int(sys.argv[2])).best_params
    print(" ".join(f"--set {key}={value}" for key, value in best.items()))
