import type { PageStore } from "../../port/driver.ts";
import type { Page } from "../../port/route-store.ts";

/** A page store inside this process. */
export class MemoryPageStore implements PageStore {
  readonly pageSize: number = 1024 * 1024;
  readonly #pages = new Map<string, string>();

  async putPages(pages: readonly Page[]): Promise<void> {
    for (const { name, text } of pages) this.#pages.set(name, text);
  }

  async getPage(name: string): Promise<string | undefined> {
    return this.#pages.get(name);
  }

  async removePages(names: readonly string[]): Promise<void> {
    for (const name of names) this.#pages.delete(name);
  }

  async clearPages(prefix: string): Promise<void> {
    for (const name of this.#pages.keys()) if (name.startsWith(`${prefix}.`)) this.#pages.delete(name);
  }
}
