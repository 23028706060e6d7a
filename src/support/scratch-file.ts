import { createCipheriv, createDecipheriv, randomBytes } from "node:crypto";
import { closeSync, openSync, readSync, unlinkSync, writeSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { newToken } from "./token.ts";

const CIPHER = "aes-128-ctr";

/**
 * Pieces of bytes that are written once, and read whole. The file has no name and its key is never stored, so a
 * crash leaves nothing to find. The calls block: writes that queued up would be the memory that this is meant to save.
 */
export class ScratchFile {
  readonly #key = randomBytes(16);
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

  /** Gives the piece's offset. After a failure, the file can still be read, but must not be written again. */
  write(bytes: Buffer): number {
    const offset = this.#written;
    const sealed = createCipheriv(CIPHER, this.#key, counterAt(offset)).update(bytes);
    for (let done = 0; done < sealed.length; ) done += writeSync(this.#descriptor, sealed, done);
    this.#written += sealed.length;
    return offset;
  }

  /** With no `offset`, the piece after the last one read. */
  read(size: number, offset: number = this.#read): Buffer {
    const sealed = Buffer.allocUnsafe(size);
    if (readSync(this.#descriptor, sealed, 0, size, offset) < size) throw new Error("The file is cut short");
    this.#read = offset + size;
    return createDecipheriv(CIPHER, this.#key, counterAt(offset)).update(sealed);
  }

  close(): void {
    closeSync(this.#descriptor);
  }
}

function counterAt(offset: number): Buffer {
  const counter = Buffer.alloc(16);
  counter.writeBigUInt64BE(BigInt(offset));
  return counter;
}
