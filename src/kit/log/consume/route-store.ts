import type { PageStore } from "../../../port/driver.ts";
import { journalLost } from "../../../port/errors.ts";
import type { Page, RouteStore, StoreCounts } from "../../../port/route-store.ts";
import { ignore } from "../../../support/async.ts";
import { piecesOf } from "../../../support/text.ts";
import { newWord } from "../../../support/token.ts";
import {
  type Checkpoint,
  type CheckpointRef,
  type JournalHead,
  readCheckpoint,
  readJournalHead,
} from "./checkpoint.ts";

const APPEND_INTERVAL = 10;
const READS_OF_A_CHANGING_JOURNAL = 5;

/**
 * `<group>.<route>.<generation>`. Pages are cleared by their prefix, and an owner that has lost its route may be late with
 * that. So only a generation that is over is cleared.
 */
function prefixOf({ key }: CheckpointRef, generation: number): string {
  return `${key.slice(key.indexOf(".") + 1)}.${generation}`;
}

async function textOf(
  pageStore: PageStore,
  ref: CheckpointRef,
  head: JournalHead | undefined,
): Promise<string | undefined> {
  if (!head) return "";
  const pieces = await Promise.all(
    head.pages.map((name) => pageStore.getPage(`${prefixOf(ref, head.generation)}.${name}`)),
  );
  return pieces.includes(undefined) ? undefined : pieces.join("");
}

/** For a reader that is not the owner. Gives the journal only if the route has parked events, or with `always`. */
export async function readParked(pageStore: PageStore, ref: CheckpointRef, always: boolean): Promise<string[]> {
  for (let reads = 0; reads < READS_OF_A_CHANGING_JOURNAL; reads++) {
    const { journal } = await readCheckpoint(ref);
    if (!always && !journal?.counts?.parkedEvents) return [];
    const text = await textOf(pageStore, ref, journal);
    if (text !== undefined) return [text];
  }
  return [];
}

/** Removes the pages of a route whose group is deleted or reset. */
export async function clearRoute(pageStore: PageStore, ref: CheckpointRef): Promise<void> {
  const { generation = 0 } = (await readJournalHead(ref).catch(ignore)) ?? {};
  for (const each of generation > 0 ? [generation - 1, generation] : [0])
    await pageStore.clearPages(prefixOf(ref, each));
}

/** The journal is in pages too. The checkpoint lists them, so it fences off the last owner and is stored with the acks. */
export class LogRouteStore implements RouteStore {
  readonly pageSize: number;
  readonly appendInterval: number;
  readonly hasSuccessor: () => Promise<boolean>;
  readonly #pageStore: PageStore;
  readonly #ref: CheckpointRef;
  readonly #checkpoint: Checkpoint;
  #head: JournalHead;

  constructor(pageStore: PageStore, ref: CheckpointRef, checkpoint: Checkpoint, hasSuccessor: () => Promise<boolean>) {
    this.pageSize = pageStore.pageSize;
    this.appendInterval = ref.stateStore.leaseTime === Infinity ? 0 : APPEND_INTERVAL;
    this.hasSuccessor = hasSuccessor;
    this.#pageStore = pageStore;
    this.#ref = ref;
    this.#checkpoint = checkpoint;
    this.#head = checkpoint.journal ?? { generation: 0, pages: [] };
  }

  async open(): Promise<string> {
    const text = await textOf(this.#pageStore, this.#ref, this.#head);
    if (text === undefined) {
      await this.clear();
      throw journalLost();
    }
    // The last owner may have stopped halfway.
    if (this.#head.generation > 0) void this.#clearLast();
    return text;
  }

  async append(text: string, counts: StoreCounts, replace: boolean): Promise<void> {
    const added = piecesOf(text, this.pageSize).map((piece) => ({ name: newWord(6), text: piece }));
    const { pages } = this.#head;
    await this.putPages(added);
    await this.#store({ ...this.#head, pages: [...(replace ? [] : pages), ...added.map(({ name }) => name)], counts });
    if (replace) void this.removePages(pages).catch(ignore);
  }

  async clear(): Promise<void> {
    await this.#store({ generation: this.#head.generation + 1, pages: [] });
    await this.#clearLast();
  }

  putPages(pages: readonly Page[]): Promise<void> {
    return this.#pageStore.putPages(pages.map(({ name, text }) => ({ name: this.#nameOf(name), text })));
  }

  getPage(name: string): Promise<string | undefined> {
    return this.#pageStore.getPage(this.#nameOf(name));
  }

  async removePages(names: readonly string[]): Promise<void> {
    // The stored journal may have stepped back to one that needs them.
    if (this.#checkpoint.isOutdated) return;
    await this.#pageStore.removePages(names.map((name) => this.#nameOf(name)));
  }

  #nameOf(name: string): string {
    return `${prefixOf(this.#ref, this.#head.generation)}.${name}`;
  }

  async #store(head: JournalHead): Promise<void> {
    await this.#checkpoint.storeJournal(head);
    this.#head = head;
  }

  #clearLast(): Promise<void> {
    return this.#pageStore.clearPages(prefixOf(this.#ref, this.#head.generation - 1)).catch(ignore);
  }
}
