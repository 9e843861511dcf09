"""The allow-list of words that class names and prompts may consist of without the user's approval.

Words are matched exactly, apart from case and a plural "s". Prefixes would also match surnames.
"""

_ANATOMY = """
abdomen abdominal adnexa ampulla anal anastomosis antral antrum anus appendiceal appendix artery bile biliary bladder
bowel caecum cardia cava cecal cecum cervix colon colonic colorectal connective corpus cystic diaphragm duct duodenal
duodenum esophageal esophagus fallopian fat flexure fundus gallbladder gastric gastroesophageal gastrointestinal gland
gut hepatic hepatocystic ileal ileocecal ileum incisura intestinal intestine jejunum junction kidney landmark larynx
ligament liver lumen mesenteric mesentery mucosa mucosal oesophageal oesophagus omentum ovarian ovary pancreas papilla
pedicle pelvic peritoneal peritoneum pharynx pyloric pylorus rectal rectum retroflex sigmoid spleen stomach submucosa
submucosal tissue tract ureter uterine uterus valve vascular vein vesicular vessel villi wall zline
"""
_FINDINGS = """
abnormal abnormality adenocarcinoma adenoma adenomatous adhesion angiectasia angiodysplasia angioectasia aphtha
atrophic atrophy barretts benign bleeding blood cancer candidiasis carcinoma celiac clot coeliac colitis crohns cyst
disease diverticula diverticulosis diverticulum duodenitis dysplasia dysplastic edema endometrioma endometriosis
erosion erosive erythema esophagitis finding gastritis haemorrhage haemorrhoid healthy hematin hemorrhage hemorrhoid
hernia hiatal hyperplasia hyperplastic ileitis inflammation inflammatory lesion lipoma lymphangiectasia malignant
metaplasia negative neoplasia neoplasm neoplastic nodule nonneoplastic nonpolyp normal oedema oesophagitis pathological
pathology pedunculated perforation polyp polypoid positive proctitis pseudopolyp reflux scar serrated sessile squamous
stenosis stricture tubular tubulovillous tumor tumour ulcer ulceration ulcerative varices villous
"""
_INSTRUMENTS_AND_ACTIONS = """
applicator aspirate bag biopsy bipolar capsule catheter cautery cholecystectomy chromoendoscopy cleaning clip clipper
clipping coagulate coagulation colonoscope colonoscopy cut cutting dissect dissection dyed electrocautery endoscope
endoscopic endoscopy extraction forceps gastroscopy gauze grasp grasper hook injection instrument irrigate irrigator
laparoscopic laparoscopy needle pack packaging polypectomy preparation resection retract retraction scissors snare
specimen stapler stent suction surgery surgical suture tattoo tool trocar tube
"""
_IMAGE_TERMS = """
artefact artifact background bbps blurry bubble class debris fluid foam foreground mask nbi null other reflection
smoke specular stool text unknown unlabeled unlabelled wli
"""
# Some of these words are also names, so a text needs one of the terms above as well.
_MODIFIERS = """
a active advanced an anatomical and are area ascending at b band barrett big black blue body border box brown bulb
burgundy by c calot center central centre clean close cm color colour containing contains crohn d dark deep depressed
descending die diminutive distal early elevated few flat fold for foreign frame from g generate grade gray green grey
has high i ia ib ii iia iib iic iii image imaging impacted in inferior infiltrating ink into ip is isp iv kudo l large
left lifted light line located low lower margin mayo medium metal middle mild mm moderate multiple narrow near nice no
non none not of on one or orange pale paris partial phase photo pink pit plate procedure proximal purple quality red
reduced region rendered right round score segment several severe shaft short showing single size small stage superior
target terminal the three tie tip to transverse triangle two type up upper verb view violet visible white with without
wrist yellow z
"""

CLINICAL_TERMS = frozenset((_ANATOMY + _FINDINGS + _INSTRUMENTS_AND_ACTIONS + _IMAGE_TERMS).split())
MODIFIERS = frozenset(_MODIFIERS.split())
