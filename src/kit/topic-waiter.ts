import { Condition } from "../support/async.ts";

export interface NewsSource {
  /** While it is set, readers sleep on. Every listener must be called when it ends. */
  readonly outage?: unknown;
  listen(topic: string, listener: () => void): () => void;
}

/** Lets a reader sleep until one of its topics has news. It starts with news, since some may have come before it. */
export class TopicWaiter {
  readonly #condition = new Condition();
  readonly #source: NewsSource;
  readonly #stop: AbortSignal;
  readonly #unlisten: (() => void)[];
  #news = true;

  constructor(source: NewsSource, watched: readonly string[], stop: AbortSignal) {
    this.#source = source;
    this.#stop = stop;
    this.#unlisten = watched.map((topic) => source.listen(topic, this.wake));
    stop.addEventListener("abort", this.#condition.notify);
  }

  readonly wake = (): void => {
    this.#news = true;
    this.#condition.notify();
  };

  /** Uses the news up. False once stopped. */
  async next(): Promise<boolean> {
    while ((!this.#news || this.#source.outage) && !this.#stop.aborted) await this.#condition.wait();
    this.#news = false;
    return !this.#stop.aborted;
  }

  close(): void {
    for (const unlisten of this.#unlisten) unlisten();
    this.#stop.removeEventListener("abort", this.#condition.notify);
  }
}
