import type { Browser, BrowserContextOptions, Locator, Page } from "playwright-core";
import { afterAll, beforeAll, expect, onTestFinished } from "vitest";
import { until } from "../../src/testing/conformance/rig.ts";
import { launchChromium } from "./chromium.ts";

/**
 * Gives a function that opens a page. It fails the test on any script error, breach of the CSP, or request to another
 * place than the page's own. A concurrent test must pass its own `onTestFinished`.
 */
export function useBrowser() {
  let browser: Browser;
  beforeAll(async () => {
    browser = await launchChromium();
  });
  afterAll(() => browser.close());

  return async function open(url: string, options: BrowserContextOptions = {}, atEnd = onTestFinished) {
    const page = await browser.newPage(options);
    const faults: string[] = [];
    const placeOf = (address: string) => address.replace(/[?#].*/, "");
    page.setDefaultTimeout(60_000);
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (line) => /Content Security|Trusted/.test(line.text()) && faults.push(line.text()));
    page.on("request", (request) => placeOf(request.url()) === placeOf(url) || faults.push(request.url()));
    atEnd(async () => {
      await page.close();
      expect(faults).toEqual([]);
    });
    await page.goto(url);
    return page;
  };
}

export const see = (within: Page | Locator, text: string | RegExp) => within.getByText(text).first().waitFor();
export const click = (within: Page | Locator, name: string) =>
  within.getByRole("button", { name, exact: true }).click();
export const follow = (page: Page, name: string) => page.getByRole("navigation").getByRole("link", { name }).click();
export const rows = (page: Page, count: number) =>
  until(async () => (await page.locator("tbody tr").count()) === count);
