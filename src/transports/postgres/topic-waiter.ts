import { Bell } from "../../support/async.ts";
import type { Watch } from "./watch.ts";

/** Lets a reader sleep until one of its topics has news. It starts with news, since some may have come before it. */
export class TopicWaiter {
  readonly #bell = new Bell();
  readonly #stop: AbortSignal;
  readonly #unlisten: (() => void)[];
  #news = true;

  constructor(watch: Watch, watched: readonly string[], stop: AbortSignal) {
    this.#stop = stop;
    this.#unlisten = watched.map((topic) => watch.listen(topic, this.wake));
    stop.addEventListener("abort", this.#bell.ring);
  }

  readonly wake = (): void => {
    this.#news = true;
    this.#bell.ring();
  };

  /** Uses the news up. False once stopped. */
  async next(): Promise<boolean> {
    while (!this.#news && !this.#stop.aborted) await this.#bell.wait();
    this.#news = false;
    return !this.#stop.aborted;
  }

  close(): void {
    for (const unlisten of this.#unlisten) unlisten();
    this.#stop.removeEventListener("abort", this.#bell.ring);
  }
}
