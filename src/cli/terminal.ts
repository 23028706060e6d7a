/** All output goes through here, so that nothing reaches the terminal unescaped. */

import { createInterface } from "node:readline";
import { printable } from "../support/describe.ts";
import { Failure } from "./failure.ts";

/** Resolves once the lines are written; to false if the reader has gone, as `head` does. */
export function print(lines: readonly string[]): Promise<boolean> {
  return new Promise((resolve, reject) => {
    process.stdout.write(
      lines.map((line) => `${printable(line)}\n`).join(""),
      (error?: NodeJS.ErrnoException | null) => {
        if (error && error.code !== "EPIPE") reject(error);
        else resolve(!error);
      },
    );
  });
}

export async function printResult({ json }: { json?: boolean }, value: unknown, ...lines: string[]): Promise<void> {
  await print(json ? [JSON.stringify(value)] : lines);
}

/** A word to the operator that is no part of the result. */
export function printNotice({ json }: { json?: boolean }, message: string): void {
  process.stderr.write(`${printable(json ? JSON.stringify({ notice: message }) : message)}\n`);
}

/** What a table should fit. A pipe gets every character. */
export function screenWidth(): number {
  return (process.stdout.isTTY && process.stdout.columns) || Infinity;
}

/** `describe` says what is about to happen, and is called only if someone is to be asked. */
export async function confirm({ yes }: { yes?: boolean }, describe: () => string | Promise<string>): Promise<void> {
  if (yes) return;
  if (!process.stdin.isTTY) throw new Failure("USAGE", `${await describe()} To go ahead, add --yes.`);
  process.stderr.write(`${printable(await describe())} Go ahead? [y/N] `);
  // The terminal stays in its own mode, so Ctrl-C ends the process as usual.
  const reader = createInterface({ input: process.stdin, terminal: false });
  const { value = "" } = await reader[Symbol.asyncIterator]().next();
  reader.close();
  if (!/^y(es)?$/i.test(value.trim())) throw new Failure("DECLINED", "Nothing was changed.");
}

/** For work that should end tidily: the first Ctrl-C or SIGTERM aborts the signal, and a second ends the process. */
export async function interruptibly<T>(work: (signal: AbortSignal) => Promise<T>): Promise<T> {
  const controller = new AbortController();
  const stopListening = (): unknown => process.off("SIGINT", interrupt).off("SIGTERM", interrupt);
  const interrupt = (): void => {
    stopListening();
    controller.abort();
  };
  process.on("SIGINT", interrupt).on("SIGTERM", interrupt);
  try {
    return await work(controller.signal);
  } finally {
    stopListening();
  }
}
