import { tmpdir } from "node:os";
import { LanebusError } from "../../errors.ts";
import type { Page, RouteStore, StoreCounts } from "../../port/route-store.ts";
import { messageOf } from "../../support/describe.ts";
import { ScratchFile } from "../../support/scratch-file.ts";

/** A file frees its space only once all its pages are gone. */
const FILE_SIZE = 64 * 1024 * 1024;

interface PageFile {
  readonly file: ScratchFile;
  pages: number;
}

/** For a broadcast group, whose events end with their instance: so do these temporary files. */
export class LocalStore implements RouteStore {
  readonly pageSize: number = 1024 * 1024;
  readonly appendInterval = 0;
  readonly #places = new Map<string, { in: PageFile; offset: number; size: number }>();
  #writing: PageFile | undefined;
  #journal = "";

  async open(): Promise<string> {
    return this.#journal;
  }

  async append(text: string, _: StoreCounts, replace: boolean): Promise<void> {
    this.#journal = replace ? text : this.#journal + text;
  }

  async clear(): Promise<void> {
    this.#journal = "";
    await this.removePages([...this.#places.keys()]);
  }

  async hasSuccessor(): Promise<boolean> {
    return false;
  }

  async putPages(pages: readonly Page[]): Promise<void> {
    try {
      for (const { name, text } of pages) {
        if (this.#places.has(name)) continue;
        this.#writing ??= { file: new ScratchFile(), pages: 0 };
        const offset = this.#writing.file.write(Buffer.from(text, "latin1"));
        this.#writing.pages++;
        this.#places.set(name, { in: this.#writing, offset, size: text.length });
        if (offset > FILE_SIZE) this.#writing = undefined;
      }
    } catch (cause) {
      if (this.#writing?.pages === 0) this.#writing.file.close();
      this.#writing = undefined;
      const message = `The events behind a stuck key could not be written to "${tmpdir()}": ${messageOf(cause)}. Give TMPDIR a writable folder with room.`;
      throw new LanebusError("UNAVAILABLE", message, { cause });
    }
  }

  async getPage(name: string): Promise<string | undefined> {
    const place = this.#places.get(name);
    return place?.in.file.read(place.size, place.offset).toString("latin1");
  }

  async removePages(names: readonly string[]): Promise<void> {
    for (const name of names) {
      const holder = this.#places.get(name)?.in;
      this.#places.delete(name);
      if (!holder || --holder.pages > 0) continue;
      holder.file.close();
      if (holder === this.#writing) this.#writing = undefined;
    }
  }
}
