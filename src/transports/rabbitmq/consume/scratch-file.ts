import { createCipheriv, createDecipheriv, randomBytes } from "node:crypto";
import { closeSync, openSync, readSync, unlinkSync, writeSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { newToken } from "../../../support/token.ts";

const CIPHER = "aes-128-ctr";

/**
 * Bytes that are written once, and read once in the same order. The file has no name and its key is never stored, so a
 * crash leaves nothing to find. The calls block: writes that queued up would be the memory that this is meant to save.
 */
export class ScratchFile {
  readonly #secret: readonly [key: Buffer, iv: Buffer] = [randomBytes(16), randomBytes(16)];
  readonly #cipher = createCipheriv(CIPHER, ...this.#secret);
  readonly #decipher = createDecipheriv(CIPHER, ...this.#secret);
  readonly #descriptor: number;
  #written = 0;
  #read = 0;

  constructor() {
    const path = join(tmpdir(), `lanebus-${newToken()}`);
    this.#descriptor = openSync(path, "wx+", 0o600);
    try {
      unlinkSync(path);
    } catch (error) {
      this.close();
      throw error;
    }
  }

  get bytesRead(): number {
    return this.#read;
  }

  get isDrained(): boolean {
    return this.#read === this.#written;
  }

  /** After a failure, the file can still be read, but must not be written again. */
  write(bytes: Buffer): void {
    const sealed = this.#cipher.update(bytes);
    for (let done = 0; done < sealed.length; ) done += writeSync(this.#descriptor, sealed, done);
    this.#written += sealed.length;
  }

  read(size: number): Buffer {
    const sealed = Buffer.allocUnsafe(size);
    if (readSync(this.#descriptor, sealed, 0, size, this.#read) < size) throw new Error("The file is cut short");
    this.#read += size;
    return this.#decipher.update(sealed);
  }

  close(): void {
    closeSync(this.#descriptor);
  }
}
