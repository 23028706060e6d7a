import { existsSync, mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Step } from "./history.ts";

/** The events whose cause of failure an operator has removed. They are files, so that every process knows at once. */
export class Fixes {
  readonly #folder: string;

  constructor(folder: string) {
    this.#folder = folder;
    mkdirSync(folder, { recursive: true });
  }

  add(step: Step, group: number): void {
    writeFileSync(this.#pathOf(step, group), "");
  }

  has(step: Step, group: number): boolean {
    return existsSync(this.#pathOf(step, group));
  }

  #pathOf({ key, flow, n }: Step, group: number): string {
    return join(this.#folder, `${group}-${key}-${flow}-${n}`);
  }
}
