/** Files take turns in one process, so each leaves it as it found it. */
import { afterAll, vi } from "vitest";

afterAll(() => {
  vi.unstubAllEnvs().useRealTimers();
});
