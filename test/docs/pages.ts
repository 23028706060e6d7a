import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

export const root = fileURLToPath(new URL("../..", import.meta.url));

export const pages = [
  "README.md",
  "CHANGELOG.md",
  "CONTRIBUTING.md",
  ...readdirSync(join(root, "docs"))
    .filter((name) => name.endsWith(".md"))
    .map((name) => `docs/${name}`),
];

export function read(path: string) {
  return readFileSync(join(root, path), "utf8");
}

const BLOCK = /(?:^<!-- ((?:(?!-->)[\s\S])*)-->\n+)?^( *)```(\w*)(.*)\n([\s\S]*?)^\2```$/gm;

/** A page's fenced blocks. `comment` is the HTML comment just above one, and `line` is that of its opening fence. */
export function blocksOf(page: string, ...languages: string[]) {
  const text = read(page);
  return [...text.matchAll(BLOCK)]
    .map(({ 0: whole, 1: comment = "", 3: language = "", 4: info = "", 5: code = "", index }) => {
      const line = text.slice(0, index + whole.indexOf("```")).split("\n").length;
      return { page, line, comment, language, info, code };
    })
    .filter(({ language }) => languages.includes(language));
}

export function proseOf(page: string) {
  return read(page).replace(BLOCK, "");
}

/** The cells of the table rows under a heading, without their backticks. Only rows that begin with code count. */
export function rowsUnder(page: string, heading: string) {
  const section = proseOf(page)
    .split(/^#+ /m)
    .find((text) => text.startsWith(heading));
  const rows = section?.match(/^\| `.*/gm);
  if (!rows) throw new Error(`${page} has no table under "${heading}"`);
  return rows.map((row) =>
    row
      .replaceAll("`", "")
      .split(/ *\| */)
      .slice(1, -1),
  );
}
